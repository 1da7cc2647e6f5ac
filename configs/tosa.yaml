# Everything that maps to TOSA runs on Arm's reference model, and the rest on `cpu`. Needs the extra neurun-py[tosa].
# To place only a part there, list `cpu` first and pin that part: `ops: {Conv2D: tosa_ref}`.
version: 1
backends: [tosa_ref, cpu, reference]
