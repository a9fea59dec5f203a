self_test = declare_dependency(
  link_with: static_library('self_test', files('self_test.c', 'trial.c'), dependencies: [os, reference], pic: true),
  dependencies: [os, reference],
)
