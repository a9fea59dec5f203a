os_dependencies = [proto_op, threads]
os_library = static_library(
  'os',
  files(
    'linux/futex.c',
    'linux/gpu.c',
    'linux/handle.c',
    'linux/library.c',
    'linux/listener.c',
    'linux/memory.c',
    'linux/poller.c',
    'linux/process.c',
    'linux/shm.c',
    'linux/socket.c',
    'linux/thread.c',
    'linux/user.c',
  ),
  dependencies: os_dependencies,
  pic: true,
)
os = declare_dependency(link_with: os_library, dependencies: os_dependencies)
