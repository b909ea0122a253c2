// Checks at compile time that a struct's field lies where its Python mirror has it.
#pragma once

#ifdef __CUDACC_RTC__
// NVRTC has no offsetof.
#define SSBLAST_OFFSET(Struct, field) __INTADDR__(&static_cast<Struct*>(nullptr)->field)
#else
#define SSBLAST_OFFSET(Struct, field) __builtin_offsetof(Struct, field)
#endif

#define SSBLAST_CHECK_FIELD(Struct, field, offset, size)                  \
  static_assert(SSBLAST_OFFSET(Struct, field) == offset &&                \
                    sizeof(static_cast<Struct*>(nullptr)->field) == size, \
                #Struct "::" #field " differs from its Python mirror")
