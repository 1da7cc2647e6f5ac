# Mixed by node. `neurun dump MODEL --verbose` shows each node's index and name.
version: 1
backends: [cpu, acl_like]
nodes:
  0: acl_like # by index in the model file
  2: acl_like
  # conv1: acl_like       by name
  # "block1/*": acl_like  by the first glob that matches; a pin that matches nothing is an error
