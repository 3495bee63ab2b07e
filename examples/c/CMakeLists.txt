# matmill c-library DIR && cmake -S examples/c -B build -DCMAKE_PREFIX_PATH=DIR && cmake --build build && build/linear
cmake_minimum_required(VERSION 3.18)
project(linear LANGUAGES C)

find_package(matmill REQUIRED)
add_executable(linear linear.c)
target_link_libraries(linear PRIVATE matmill::matmill)

# The example needs the toolkit only for its own memory, which `linear gpu` takes from CUDA.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  target_compile_definitions(linear PRIVATE WITH_CUDA)
  target_link_libraries(linear PRIVATE CUDA::cudart)
endif()
