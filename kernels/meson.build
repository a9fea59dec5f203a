lowering = declare_dependency(
  link_with: static_library('lowering', 'lower.c', dependencies: proto_op, pic: true),
  dependencies: proto_op,
)

subdir('cpu')
subdir('gpu')
