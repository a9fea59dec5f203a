reference_library = static_library(
  'reference',
  files(
    'attention.c',
    'element.c',
    'noise.c',
    'operand.c',
    'philox.c',
    'problem.c',
    'quantize.c',
    'reference.c',
    'verdict.c',
  ),
  c_args: no_coverage,
  dependencies: proto_op,
  override_options: 'optimization=3',
)
reference = declare_dependency(link_with: reference_library, dependencies: proto_op)
