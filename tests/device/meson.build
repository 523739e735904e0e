twin = executable(
  'twin',
  'twin.c',
  'twin_convert.c',
  'twin_events.c',
  'twin_memory.c',
  'twin_merge.c',
  'twin_reduce.c',
  'twin_repeat.c',
  'twin_shared_memory.c',
  'twin_sharing.c',
  'twin_update.c',
  c_args: '-ffp-contract=off',
  dependencies: [cmocka, cpu, cpu_wide],
)
device_test = {'suite': 'device', 'timeout': 180}

foreach level : native_levels
  test('twin-' + level, twin, args: 'cpu', env: {'DSPARAM_SIMD': level}, kwargs: device_test)
endforeach
test('twin-wide', twin, args: 'wide', kwargs: device_test)

test('quantize', executable('test_quantize', 'test_quantize.c', dependencies: [cmocka, cpu]), kwargs: device_test)

sh = find_program('sh')
skip_because = ['-c', 'echo "skipped: $0"; exit 77']

if have_cuda
  # The driver maps memory in a range that ASan would otherwise keep for itself.
  asan = {'ASAN_OPTIONS': 'protect_shadow_gap=0'}
  test('twin-gpu', twin, args: cuda_module, env: asan, kwargs: device_test)
  test('registers', find_program('registers'), args: [step_kernels, '--', nvcc.full_path(), nvcc_args, step_kernel_args], kwargs: device_test)
else
  test('twin-gpu', sh, args: [skip_because, 'built without the CUDA toolkit'], kwargs: device_test)
endif

have_emulator = have_cuda and host_machine.cpu_family() == 'x86_64'
have_emulator = have_emulator and add_languages('cpp', native: false, required: false)
if not have_emulator
  reason = 'the emulated GPU needs the CUDA toolkit, a C++ compiler and x86-64'
  test('twin-emulated', sh, args: [skip_because, reason], kwargs: device_test)
  subdir_done()
endif

subdir('emulator')
subdir('torch')
two_gpus = {'DSPARAM_EMULATED_GPUS': '2', 'CUDA_VISIBLE_DEVICES': '0,1'}
foreach order : ['forward', 'reverse']
  fibers = two_gpus + {'DSPARAM_FIBER_ORDER': order}
  test('twin-emulated-' + order, twin, args: emulated_module, env: fibers, kwargs: device_test)
  test(
    'self-test-emulated-' + order,
    dsworker,
    args: ['--self-test', '--device=cuda'],
    env: fibers + {'DSPARAM_CUDA_MODULE': emulated_module.full_path()},
    depends: emulated_module,
    kwargs: device_test,
  )
endforeach

cuda_host_test = executable('test_cuda_host', 'test_cuda_host.c', dependencies: [cmocka, emulator, models])
test('cuda-host', cuda_host_test, kwargs: device_test)

cuda_sharing_test = executable(
  'test_cuda_sharing',
  'test_cuda_sharing.c',
  link_args: '-Wl,--wrap=dsp_now_s',
  dependencies: [cmocka, emulator],
)
test('cuda-sharing', cuda_sharing_test, env: two_gpus, kwargs: device_test)

test(
  'cuda-processes',
  executable('test_cuda_processes', 'test_cuda_processes.c', dependencies: [cmocka, cpu]),
  env: {'DSPARAM_CUDA_MODULE': emulated_module.full_path()},
  depends: emulated_module,
  kwargs: device_test,
)
