# Every operation on `acl_like`, which computes in NCHW. An NHWC model gets a permute at each end.
version: 1
backends: [acl_like]
