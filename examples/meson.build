executable('line_fit', 'line_fit.c', dependencies: libdsparam)
install_data('demo.json', 'fortunes.json', install_dir: share_dir)
install_data('demo', install_dir: share_dir, install_mode: 'rwxr-xr-x')
install_subdir('python', install_dir: share_dir, exclude_directories: ['__pycache__'])

# The demo trains on the manual where it finds no other text.
install_subdir('../docs', install_dir: share_dir, exclude_directories: ['man'])
