# What an op is and whether one is valid. Direct mode needs no more than this, and no msgpack.
proto_op_library = static_library(
  'proto_op',
  files('axes.c', 'error.c', 'expect.c', 'field.c', 'op.c', 'sized.c', 'tensor.c', 'validate.c', 'verb.c'),
  include_directories: root,
  pic: true,
)
proto_op = declare_dependency(link_with: proto_op_library, include_directories: root, dependencies: libm)
