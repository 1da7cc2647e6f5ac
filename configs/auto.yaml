# The default, spelled out: the placement with the least estimated time, kernels and permutes together.
# `neurun tune MODEL -o placement.yaml` measures those times instead.
version: 1
backends: [cpu, acl_like, reference]
placement: auto
