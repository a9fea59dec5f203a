program_resources = import('windows').compile_resources('program.rc', depend_files: 'program.manifest')

# Makes a DLL's list of exports from the library's version script.
list_exports = [find_program('sed', native: true), '-n', '-e', '1i EXPORTS', '-e', '/^ *attnd_/{s/;//;p}']
