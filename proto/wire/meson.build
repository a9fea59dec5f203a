proto_wire_library = static_library(
  'proto_wire',
  files('decode.c', 'encode.c', 'lane.c', 'message.c', 'wire.c'),
  dependencies: [os, msgpack],
  pic: true,
)
proto = declare_dependency(link_with: proto_wire_library, dependencies: [os, msgpack])
