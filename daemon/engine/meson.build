engine_library = static_library(
  'engine',
  files(
    'account.c',
    'buffer.c',
    'cache.c',
    'engine.c',
    'flight.c',
    'mailbox.c',
    'object.c',
    'op_task.c',
    'page.c',
    'prepared.c',
    'queue.c',
    'scheduler.c',
    'self_test.c',
    'sequence.c',
    'steering.c',
    'trace.c',
    'worker.c',
  ),
  dependencies: [proto, devices, threads],
)
engine = declare_dependency(link_with: engine_library, dependencies: [proto, devices, threads])
