# To be copied and edited, so that installing again overwrites nobody's settings.
install_data(
  'slurm/train.sbatch',
  'slurm/workers.sbatch',
  'systemd/dsparamd.env',
  'systemd/dsworker.env',
  install_dir: share_dir,
)
install_data('slurm/submit', install_dir: share_dir, install_mode: 'rwxr-xr-x')

if wheel
  subdir_done()
endif

# Under the prefix, where systemd looks for both /usr and /usr/local.
unit_settings = {
  'bindir': get_option('prefix') / get_option('bindir'),
  'hardening': import('fs').read('systemd/hardening.conf').strip(),
}
foreach unit : ['dsparamd@.service', 'dsworker@.service']
  configure_file(
    input: 'systemd' / unit + '.in',
    output: unit,
    configuration: unit_settings,
    install_dir: 'lib/systemd/system',
  )
endforeach
install_data('systemd/dsparam.conf', install_dir: 'lib/sysusers.d')

# Bash looks for completion under each command's name.
foreach name : ['dsctl', 'dsparamd', 'dsrun', 'dsworker']
  install_man('../docs/man' / name + '.1')
  install_data('completion.bash', rename: name, install_dir: get_option('datadir') / 'bash-completion/completions')
endforeach
