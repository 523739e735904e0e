executable('line_fit', 'line_fit.c', dependencies: libdsparam)
install_data('fortunes.json', install_dir: share_dir)
