# What earlier releases promised. check.py says how to record another.
wire_tables = executable('wire_tables', 'wire_tables.c', dependencies: proto)
source_root = meson.project_source_root()
release_environment = daemon_environment + {
  'ATTND_HEADERS': ':'.join([
    source_root / 'proto/op/attnd_op.h',
    source_root / 'client/attnd.h',
    source_root / 'client/direct/attnd_direct.h',
  ]),
  'ATTND_LIBRARIES': ':'.join([client_library.full_path(), direct_library.full_path()]),
  'ATTND_NATIVE_DIR': python_native_dir,
  'ATTND_SOURCE': source_root,
  'ATTND_WIRE_TABLES': wire_tables.full_path(),
  'PYTHONPATH': source_root / 'client/python',
}

release_check = files('check.py')
release_tests = {
  'release-c': [needs_modules, 'sys', release_check, 'c'],
  'release-flags': [needs_modules, 'sys', release_check, 'flags'],
  'release-wire': [files('../with-daemon'), 'cpu', needs_modules, 'msgpack', release_check, 'wire'],
  'protocol-doc': [
    [files('../with-daemon'), 'cpu', needs_modules, 'msgpack,pytest'],
    ['-m', 'pytest', '-q', '-p', 'no:cacheprovider', files('test_protocol_doc.py')],
  ],
}
if get_option('b_sanitize') == 'none'
  release_tests += {'release-python': [needs_modules, 'numpy,torch,transformers', release_check, 'python']}
endif
foreach name, command : release_tests
  test(
    name,
    find_program('env'),
    args: command,
    env: release_environment,
    depends: [attnd, attnctl, python_native, wire_tables],
    suite: 'release',
    timeout: 300,
  )
endforeach
