cmake_minimum_required(VERSION 3.18)
project(matmill VERSION ${SKBUILD_PROJECT_VERSION} LANGUAGES C CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(OpenMP)

# The core knows nothing of Python, and needs neither torch nor a CUDA toolkit.
file(GLOB core_sources CONFIGURE_DEPENDS native/runtime/*.cpp native/cpu/*.cpp native/cpu/isa/*.cpp)
add_library(core STATIC ${core_sources})
target_include_directories(core PUBLIC native)
# The CPU kernels say where they fuse a multiply and an add, so that the bits do not depend on what gets inlined.
target_compile_options(core PRIVATE -Wall -Wextra -ffp-contract=off)
# Otherwise their speed depends on where the linker puts them: by 8% at 16x4096x4096 in bfloat16, on an AMD EPYC.
target_compile_options(core PRIVATE -falign-functions=64 -falign-loops=64)
# An activation that a switch lacks must not compile.
target_compile_options(core PRIVATE -Werror=switch)
target_link_libraries(core PUBLIC ${CMAKE_DL_LIBS})
if(OpenMP_CXX_FOUND)
  # Linked by name, so that the copy which PyTorch has loaded serves both: two thread pools would fight.
  target_link_libraries(core PUBLIC OpenMP::OpenMP_CXX)
endif()

file(GLOB binding_sources CONFIGURE_DEPENDS native/python/*.cpp)
nanobind_add_module(_native NOMINSIZE ${binding_sources})
target_link_libraries(_native PRIVATE core)
install(TARGETS _native LIBRARY DESTINATION matmill)

add_subdirectory(native/capi)
