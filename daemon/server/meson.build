libuv = dependency(is_windows ? 'libuv-static' : 'libuv')

server_library = static_library(
  'server',
  files(
    '../log.c',
    'call.c',
    'closer.c',
    'handles.c',
    'peer.c',
    'policy.c',
    'report.c',
    'server.c',
    'user.c',
    'verbs.c',
    'verbs_buffer.c',
    'verbs_op.c',
    'verbs_prefix.c',
    'verbs_sequence.c',
    'watch_@0@.c'.format(os_name),
  ),
  dependencies: [engine, libuv, proto],
)
server = declare_dependency(link_with: server_library, dependencies: [engine, libuv, proto])
