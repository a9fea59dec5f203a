engine_library = static_library(
  'engine',
  files(
    'buffer.c',
    'engine.c',
    'flight.c',
    'mailbox.c',
    'object.c',
    'op_task.c',
    'prepared.c',
    'queue.c',
    'scheduler.c',
    'self_test.c',
    'sequence.c',
    'trace.c',
    'worker.c',
  ),
  dependencies: [kv, threads],
)
engine = declare_dependency(link_with: engine_library, dependencies: [kv, threads])
