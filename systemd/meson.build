unit_paths = {'bindir': get_option('prefix') / get_option('bindir')}

# One daemon for every GPU, or one for each, whose instance name is the GPU's PCI address.
# AMD's kernel driver tells every process that has a GPU open of that GPU's reset, so an instance gets only its own.
unit_flavours = {
  'attnd': {
    'name': 'attnd',
    'socket': 'attnd',
    'arguments': '$ATTND_OPTIONS',
    'cache_dir': 'attnd',
    'for_gpu': '',
    'render_nodes': 'char-drm',
  },
  'attnd@': {
    'name': 'attnd@%i',
    'socket': '%i',
    'arguments': '--device %i $ATTND_OPTIONS',
    'cache_dir': 'attnd/%i',
    'for_gpu': ' for the GPU at %i',
    'render_nodes': '/dev/dri/by-path/pci-%i-render',
  },
}
foreach unit, flavour : unit_flavours
  foreach kind : ['service', 'socket']
    configure_file(
      input: 'attnd.' + kind + '.in',
      output: unit + '.' + kind,
      configuration: unit_paths + flavour,
      install_dir: 'lib/systemd/system',
    )
  endforeach
endforeach
subdir('user')

install_data('attnd.sysusers', rename: 'attnd.conf', install_dir: 'lib/sysusers.d')
install_data('attnd.conf', install_dir: get_option('datadir') / 'doc/attnd/examples')
