# What `matmill c-library` copies: a tree for the library itself, and one for each of its flags.
set(trees matmill/_c_library/trees)

file(GLOB library_sources CONFIGURE_DEPENDS *.cpp)
add_library(matmill SHARED ${library_sources})
target_include_directories(matmill PUBLIC include)
target_compile_options(matmill PRIVATE -Wall -Wextra)
target_link_libraries(matmill PRIVATE core)
# Never unloaded: OpenMP's threads and captured graphs outlive a dlclose().
target_link_options(matmill PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/package/exports.map" "LINKER:-z,nodelete")
install(TARGETS matmill LIBRARY DESTINATION ${trees}/matmill/lib)
install(DIRECTORY include DESTINATION ${trees}/matmill)

include(CMakePackageConfigHelpers)
write_basic_package_version_file(matmill-config-version.cmake COMPATIBILITY AnyNewerVersion)
configure_file(package/matmill.pc.in matmill.pc @ONLY)
install(FILES package/matmill-config.cmake ${CMAKE_CURRENT_BINARY_DIR}/matmill-config-version.cmake
        DESTINATION ${trees}/matmill/lib/cmake/matmill)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/matmill.pc DESTINATION ${trees}/matmill/lib/pkgconfig)

add_library(infiniop SHARED infiniop/infiniop.c)
target_include_directories(infiniop PUBLIC infiniop/include)
target_compile_options(infiniop PRIVATE -Wall -Wextra)
target_link_libraries(infiniop PRIVATE matmill)
set_target_properties(infiniop PROPERTIES INSTALL_RPATH "$ORIGIN")
install(TARGETS infiniop LIBRARY DESTINATION ${trees}/infiniop/lib)
install(DIRECTORY infiniop/include DESTINATION ${trees}/infiniop)

Python_add_library(wgmma MODULE wgmma.c)
install(TARGETS wgmma LIBRARY DESTINATION ${trees}/wgmma)
