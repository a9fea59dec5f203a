gpu_host_sources += files('hopper.c', 'launch.c', 'operands.c', 'schedule.c')

# Scores must round alike in every pass, so only the source fuses a multiply with an add. An exactly rounded
# division is a call, across which no matrix product may be in flight.
hopper = {'families': ['hopper'], 'flags': ['-ffp-contract=off', '-mllvm=-nvptx-prec-divf32=1']}

foreach name : ['bwd_stats', 'gather', 'merge']
  gpu_modules += hopper + {'name': 'hopper_' + name, 'source': 'hopper' / name + '.c'}
endforeach

# The passes of each variant and their consumers, as in shapes.h.
foreach variant, passes : {
  '64': {'forward': 4, 'dq': 2, 'dkdv': 2},
  '64_short': {'forward': 2, 'dq': 4},
  '64_few_keys': {'forward': 2},
  '128': {'forward': 2, 'dq': 2, 'dkdv': 2},
  '192_128': {'forward': 2, 'dq': 2, 'dkdv': 2},
  '192': {'forward': 2, 'dq': 2, 'dk': 2, 'dv': 2},
  '256': {'forward': 2, 'dq': 2, 'dk': 2, 'dv': 2},
  '384': {'forward': 2},
  '512': {'forward': 2},
  '576_512': {'forward': 2},
  '64_general': {'forward': 4, 'dq': 2, 'dkdv': 2},
  '128_general': {'forward': 2, 'dq': 2, 'dkdv': 2},
  '256_general': {'forward': 2, 'dq': 2, 'dk': 2, 'dv': 2},
}
  foreach pass, consumers : passes
    foreach type : ['fp16', 'bf16']
      gpu_modules += hopper + {
        'name': '_'.join('hopper', pass, type, variant),
        'source': pass == 'forward' ? 'hopper/forward.c' : 'hopper/backward.c',
        'defines': [
          'PASS=HOPPER_' + pass.to_upper(),
          'ELEMENT=TYPE_' + type.to_upper(),
          'VARIANT=VARIANT_' + variant.to_upper(),
        ],
        'threads': 128 * (consumers + 1),
      }
    endforeach
  endforeach
endforeach
