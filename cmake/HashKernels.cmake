# Writes OUTPUT, a C file that defines tn_kernel_build as a hash of SOURCES and TOOLCHAIN.
set(all "${TOOLCHAIN}")
foreach(source IN LISTS SOURCES)
  file(SHA256 "${source}" one)
  string(APPEND all "${one}")
endforeach()
string(SHA256 hash "${all}")
string(SUBSTRING "${hash}" 0 16 hash)
file(WRITE "${OUTPUT}" "const char tn_kernel_build[] = \"${hash}\";\n")
