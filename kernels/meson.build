lowering = declare_dependency(
  link_with: static_library('lowering', 'lower.c', dependencies: proto, pic: true),
  dependencies: proto,
)

subdir('cpu')
subdir('gpu')
