engine_library = static_library(
  'engine',
  files(
    'buffer.c',
    'engine.c',
    'mailbox.c',
    'object.c',
    'op_task.c',
    'prepared.c',
    'queue.c',
    'scheduler.c',
    'self_test.c',
    'sequence.c',
    'slab_lease.c',
    'trace.c',
    'usage.c',
    'worker.c',
  ),
  dependencies: [kv, self_test, threads],
)
engine = declare_dependency(link_with: engine_library, dependencies: [kv, self_test, threads])
