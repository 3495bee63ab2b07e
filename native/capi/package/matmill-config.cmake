# find_package(matmill) gives matmill::matmill, and matmill::infiniop if that was written too. The folder may be moved.
get_filename_component(_matmill_root "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
foreach(_matmill_name matmill infiniop)
  if(EXISTS "${_matmill_root}/lib/lib${_matmill_name}.so" AND NOT TARGET matmill::${_matmill_name})
    add_library(matmill::${_matmill_name} SHARED IMPORTED)
    set_target_properties(matmill::${_matmill_name} PROPERTIES
      IMPORTED_LOCATION "${_matmill_root}/lib/lib${_matmill_name}.so"
      INTERFACE_INCLUDE_DIRECTORIES "${_matmill_root}/include")
  endif()
endforeach()
