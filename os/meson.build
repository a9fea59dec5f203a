is_windows = host_machine.system() == 'windows'
os_name = is_windows ? 'windows' : 'linux'

os_modules = ['futex', 'gpu', 'handle', 'library', 'listener', 'memory', 'poller', 'process', 'shm', 'thread', 'user']
os_dependencies = [proto_op, threads]
if is_windows
  os_modules += ['address', 'connect', 'pipe', 'sid', 'win32']
  os_dependencies += [cc.find_library('ntdll'), cc.find_library('synchronization')]
else
  os_modules += 'socket'
  os_dependencies += dependency('dl')
endif

os_sources = []
foreach name : os_modules
  os_sources += files(os_name / name + '.c')
endforeach
os_library = static_library('os', os_sources, dependencies: os_dependencies, pic: true)
os = declare_dependency(link_with: os_library, dependencies: os_dependencies)

# Apart, because only the daemon needs it.
if not get_option('library_only')
  sha256_dependency = is_windows ? cc.find_library('bcrypt') : dependency('libsodium')
  sha256 = declare_dependency(
    link_with: static_library('sha256', os_name / 'sha256.c', dependencies: [proto_op, sha256_dependency]),
    dependencies: sha256_dependency,
  )
endif
