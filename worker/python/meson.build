install_subdir('dsparam', install_dir: package_dir, strip_directory: true, exclude_directories: ['__pycache__'])
