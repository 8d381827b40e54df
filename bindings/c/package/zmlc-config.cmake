# Gives the targets zmlc::zmlc, which is the shared library, and zmlc::static.
if(NOT TARGET zmlc::zmlc)
  get_filename_component(_zmlc_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  add_library(zmlc::zmlc SHARED IMPORTED)
  set_target_properties(zmlc::zmlc PROPERTIES
    IMPORTED_LOCATION "${_zmlc_prefix}/lib/libzmlc.so.1"
    IMPORTED_SONAME libzmlc.so.1
    INTERFACE_INCLUDE_DIRECTORIES "${_zmlc_prefix}/include")
  add_library(zmlc::static STATIC IMPORTED)
  set_target_properties(zmlc::static PROPERTIES
    IMPORTED_LOCATION "${_zmlc_prefix}/lib/libzmlc.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_zmlc_prefix}/include"
    INTERFACE_LINK_LIBRARIES "m;dl;pthread")
  unset(_zmlc_prefix)
endif()
