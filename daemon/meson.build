subdir('device')
subdir('disk')
subdir('kv')
subdir('engine')
subdir('server')

attnd_dependencies = [server, is_windows ? cc.find_library('winmm') : dependency('inih')]
attnd = executable(
  'attnd',
  files('devices.c', 'main.c', 'options.c', 'service.c'),
  is_windows ? files('config_windows.c', 'manager_windows.c') : files('config.c', 'manager_linux.c'),
  program_resources,
  dependencies: attnd_dependencies,
  install: true,
)
