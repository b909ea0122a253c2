#pragma once

inline unsigned char* dynamic_shared_memory() { return emulator::shared_memory(); }
