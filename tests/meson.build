cmocka = dependency('cmocka', required: get_option('tests'))
subdir('e2e') # The benchmarks use it too, and need no cmocka.
if not cmocka.found()
  subdir_done()
endif

# A SIMD level that this processor lacks cannot run. 'wide' stands in: the same source at AVX-512's width, built
# without its instructions.
native_levels = ['portable']
foreach level, flag : {'avx2': 'avx2', 'avx512': 'avx512f'}
  if run_command('grep', '-qw', flag, '/proc/cpuinfo', check: false).returncode() == 0
    native_levels += level
  else
    message('This processor lacks @0@: its kernels are tested only through their stand-in.'.format(level))
  endif
endforeach

subdir('fuzz')
subdir('config')
subdir('data')
subdir('device')
subdir('ledger')
subdir('model')
subdir('proto')
subdir('sim')
