subdir('device')
subdir('kv')
subdir('engine')
subdir('server')

attnd_dependencies = [server, dependency('inih'), cc.find_library('dl', required: false)]
attnd = executable(
  'attnd',
  files('config.c', 'devices.c', 'main.c', 'manager_linux.c', 'options.c', 'service.c'),
  dependencies: attnd_dependencies,
  install: true,
)
