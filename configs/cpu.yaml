# Every operation on `cpu`, which computes in NHWC. An operation that it lacks is an error.
version: 1
backends: [cpu]
