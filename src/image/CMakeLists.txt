pkg_check_modules(JPEG REQUIRED IMPORTED_TARGET GLOBAL libjpeg)
pkg_check_modules(PNG REQUIRED IMPORTED_TARGET GLOBAL libpng>=1.6)
pkg_check_modules(WEBP REQUIRED IMPORTED_TARGET GLOBAL libwebp libwebpdemux)

tine_add_part(image
  SOURCES data_url.c decode.c jpeg_file.c orientation.c patches.c png_file.c processor.c resize.c
    webp_file.c
  LIBRARIES PkgConfig::JPEG PkgConfig::PNG PkgConfig::WEBP)
