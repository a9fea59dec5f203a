support_dependencies = [check, jansson, libattnd, proto, reference, threads]
support = declare_dependency(
  link_with: static_library('support', files('expect.c', 'harness.c', 'json.c', 'raw.c', 'sample.c'), dependencies: support_dependencies),
  dependencies: support_dependencies,
)
