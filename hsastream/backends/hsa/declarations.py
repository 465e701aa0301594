"""ROCr's interface, as far as we use it. All of it is in every release from 5.2 to 7.

ROCr wraps each handle in a struct of one `uint64_t`, which x86-64 and aarch64 pass as the integer
itself. A test compares all of this with ROCr's headers.
"""

from enum import IntEnum, IntFlag

# Each returns a status.
FUNCTIONS = """
int hsa_init(void);
int hsa_shut_down(void);
int hsa_status_string(int status, const char **text);
int hsa_system_get_info(int attribute, void *value);
int hsa_iterate_agents(int (*visit)(uint64_t agent, void *data), void *data);
int hsa_agent_get_info(uint64_t agent, int attribute, void *value);
int hsa_agent_iterate_isas(uint64_t agent, int (*visit)(uint64_t isa, void *data), void *data);
int hsa_isa_get_info_alt(uint64_t isa, int attribute, void *value);
int hsa_amd_register_system_event_handler(void *handler, void *data);

int hsa_amd_agent_iterate_memory_pools(uint64_t agent, int (*visit)(uint64_t pool, void *data),
                                       void *data);
int hsa_amd_memory_pool_get_info(uint64_t pool, int attribute, void *value);
int hsa_amd_agent_memory_pool_get_info(uint64_t agent, uint64_t pool, int attribute, void *value);
int hsa_amd_memory_pool_allocate(uint64_t pool, size_t size, uint32_t flags, uint64_t *address);
int hsa_amd_memory_pool_free(uint64_t address);
int hsa_memory_copy(uint64_t target, uint64_t source, size_t size);
int hsa_amd_memory_fill(uint64_t address, uint32_t value, size_t count);
int hsa_amd_agents_allow_access(uint32_t count, const uint64_t *agents, const uint32_t *flags,
                                uint64_t address);

int hsa_amd_signal_create(int64_t value, uint32_t consumer_count, const uint64_t *consumers,
                          uint64_t attributes, uint64_t *signal);
int hsa_signal_destroy(uint64_t signal);
int hsa_queue_create(uint64_t agent, uint32_t size, uint32_t type, void *on_error, void *data,
                     uint32_t private_segment_size, uint32_t group_segment_size, uint64_t *queue);
int hsa_queue_inactivate(uint64_t queue);
int hsa_queue_destroy(uint64_t queue);
int hsa_amd_queue_set_priority(uint64_t queue, int priority);
int hsa_amd_profiling_set_profiler_enabled(uint64_t queue, int enable);

int hsa_code_object_reader_create_from_memory(const void *code, size_t size, uint64_t *reader);
int hsa_code_object_reader_destroy(uint64_t reader);
int hsa_executable_create_alt(int profile, int rounding, const char *options, uint64_t *executable);
int hsa_executable_load_agent_code_object(uint64_t executable, uint64_t agent, uint64_t reader,
                                          const char *options, uint64_t *loaded);
int hsa_executable_freeze(uint64_t executable, const char *options);
int hsa_executable_destroy(uint64_t executable);
int hsa_executable_get_symbol_by_name(uint64_t executable, const char *name, const uint64_t *agent,
                                      uint64_t *symbol);
int hsa_executable_symbol_get_info(uint64_t symbol, int attribute, void *value);
"""

# hsa_amd_memory_pool_link_info_t, in 32-bit words. Two bytes of one say which atomics it carries.
LINK_INFO_WORDS, LINK_ATOMICS_WORD, LINK_TYPE_WORD = 7, 4, 5


class Hsa(IntEnum):
    """ROCr's constants, less their `HSA_` prefix."""

    STATUS_SUCCESS = 0
    STATUS_ERROR_INVALID_ALLOCATION = 0x1003
    STATUS_ERROR_OUT_OF_RESOURCES = 0x1008
    STATUS_ERROR_NOT_INITIALIZED = 0x100B
    STATUS_ERROR_INVALID_SYMBOL_NAME = 0x1013
    STATUS_ERROR_MEMORY_APERTURE_VIOLATION = 41
    STATUS_ERROR_EXCEPTION = 0x1016

    SYSTEM_INFO_TIMESTAMP = 2
    SYSTEM_INFO_TIMESTAMP_FREQUENCY = 3
    AMD_SYSTEM_INFO_EXT_VERSION_MINOR = 0x208  # refused by ROCr 5.2

    AGENT_INFO_PROFILE = 4
    AGENT_INFO_WAVEFRONT_SIZE = 6
    AGENT_INFO_WORKGROUP_MAX_DIM = 7
    AGENT_INFO_GRID_MAX_DIM = 9
    AGENT_INFO_QUEUE_MIN_SIZE = 13
    AGENT_INFO_DEVICE = 17
    AGENT_INFO_CACHE_SIZE = 18
    AGENT_INFO_ISA = 19
    AMD_AGENT_INFO_COMPUTE_UNIT_COUNT = 0xA002
    AMD_AGENT_INFO_BDFID = 0xA006
    AMD_AGENT_INFO_PRODUCT_NAME = 0xA009
    AMD_AGENT_INFO_MAX_WAVES_PER_CU = 0xA00A
    AMD_AGENT_INFO_DOMAIN = 0xA00F
    AMD_AGENT_INFO_UUID = 0xA011
    AMD_AGENT_INFO_MEMORY_AVAIL = 0xA015  # refused by ROCr 5.2
    AMD_AGENT_INFO_TIMESTAMP_FREQUENCY = 0xA016  # refused by ROCr 5.2
    AMD_AGENT_INFO_DRIVER_UID = 0xA112  # refused by ROCr 5.2
    AMD_AGENT_INFO_NEAREST_CPU = 0xA113  # refused by ROCr 5.2
    DEVICE_TYPE_CPU = 0
    DEVICE_TYPE_GPU = 1
    ISA_INFO_NAME_LENGTH = 0
    ISA_INFO_NAME = 1

    AMD_MEMORY_POOL_INFO_SEGMENT = 0
    AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1
    AMD_MEMORY_POOL_INFO_SIZE = 2
    AMD_MEMORY_POOL_INFO_RUNTIME_ALLOC_ALLOWED = 5
    AMD_SEGMENT_GLOBAL = 0
    AMD_SEGMENT_GROUP = 3
    AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT = 1
    AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED = 2
    AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4
    AMD_AGENT_MEMORY_POOL_INFO_ACCESS = 0
    AMD_AGENT_MEMORY_POOL_INFO_NUM_LINK_HOPS = 1
    AMD_AGENT_MEMORY_POOL_INFO_LINK_INFO = 2
    AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED = 0
    AMD_LINK_INFO_TYPE_XGMI = 4

    AMD_SIGNAL_AMD_GPU_ONLY = 1
    QUEUE_TYPE_SINGLE = 1
    AMD_QUEUE_PRIORITY_LOW = 0
    AMD_QUEUE_PRIORITY_HIGH = 2

    DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT = 0
    SYMBOL_KIND_VARIABLE = 0
    EXECUTABLE_SYMBOL_INFO_TYPE = 0
    EXECUTABLE_SYMBOL_INFO_VARIABLE_SIZE = 9
    EXECUTABLE_SYMBOL_INFO_VARIABLE_ADDRESS = 21
    EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT = 22


class MemoryFault(IntFlag):
    """The reasons for a memory fault, less their `HSA_AMD_MEMORY_FAULT_` prefix."""

    PAGE_NOT_PRESENT = 1 << 0
    READ_ONLY = 1 << 1
    NX = 1 << 2
    HOST_ONLY = 1 << 3
    DRAMECC = 1 << 4
    IMPRECISE = 1 << 5
    SRAMECC = 1 << 6
    HANG = 1 << 31
