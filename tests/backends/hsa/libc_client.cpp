// A small client of LLVM libc's RPC. With LATER it has the later layout, and LOCKS changes its
// size.
#ifndef LOCKS
#define LOCKS 128
#endif
#define EXPORT extern "C" [[gnu::visibility("protected")]]
#define KERNEL EXPORT [[clang::amdgpu_kernel]] void
using u32 = unsigned;
using u64 = unsigned long;

struct Client {
    u32 ports, *inbox, *outbox;
    u64 (*headers)[2], (*slots)[64][8];
    u32 locks[LOCKS];
};

#ifdef LATER
EXPORT Client __llvm_rpc_client = {};
static Client &client = __llvm_rpc_client;
constexpr u64 OPCODES = 0x63000000;
#else
static Client client;
EXPORT Client *__llvm_libc_rpc_client = &client;
constexpr u64 OPCODES = 0xdead0000; // the opcode has 16 bits, and padding follows
#endif

static u64 ballot(bool vote) { return __builtin_amdgcn_ballot_w64(vote); }
static u32 lane() { return __builtin_amdgcn_workitem_id_x() % 64; }

static u64 length(const char *text) {
    u64 size = 0;
    while (text[size])
        size++;
    return size;
}

// A group is one wave, and always takes the same port: one left locked would hang the next launch.
struct Port {
    u32 index = __builtin_amdgcn_workgroup_id_x() % 32;
    volatile u64 *slot = client.slots[index][lane()];

    explicit Port(u32 opcode) {
        u64 lanes = ballot(true);
        while (
            !ballot(!(__atomic_fetch_or(client.locks, 1u << index, __ATOMIC_SEQ_CST) >> index & 1)))
            __builtin_amdgcn_s_sleep(1);
        wait();
        client.headers[index][0] = lanes;
        client.headers[index][1] = OPCODES + opcode;
    }
    ~Port() { __atomic_fetch_and(client.locks, ~(1u << index), __ATOMIC_SEQ_CST); }

    void wait() {
        while (__atomic_load_n(&client.inbox[index], __ATOMIC_ACQUIRE) != client.outbox[index])
            __builtin_amdgcn_s_sleep(1);
    }
    void post(u64 word) {
        slot[0] = word;
        __atomic_store_n(&client.outbox[index], !client.outbox[index], __ATOMIC_RELEASE);
    }
    u64 exchange(u64 word) {
        post(word);
        wait();
        return slot[0];
    }
    u64 blob(const void *data, u64 size) {
        slot[0] = size;
        u64 sent = 0, start = 8;
        do {
            for (u64 at = start; at < 64; at++, sent++)
                if (sent < size) ((volatile char *)slot)[at] = ((const char *)data)[sent];
            exchange(slot[0]);
            start = 0;
        } while (ballot(sent < size));
        return slot[0];
    }
    u64 print(const char *format, const void *arguments) {
        blob(arguments, blob(format, length(format) + 1));
        while (ballot(slot[1])) {
            auto text = (const char *)slot[1];
            blob(text, text ? length(text) + 1 : 0);
        }
        return slot[0];
    }
};

KERNEL say(int tag) {
    struct [[gnu::packed]] {
        int tag;
        const char *first, *second;
        u32 item;
    } arguments = {tag, lane() % 2 ? "odd" : nullptr, "both",
                   __builtin_amdgcn_workgroup_id_x() * 64 + lane()};
    Port(24).print("%d %s %s %u\n", &arguments);
}

KERNEL forms(u64 *out) {
    struct {
        int width, number;
        char letter[4];
        double real;
    } aligned = {4, -7, {'x'}, 2.5};
    out[0] = Port(22).print("%*d %c %.1f\n", &aligned);
    out[1] = Port(5).blob("line", 4);
    out[2] = Port(3).blob("oops", 4);
    Port port(4);
    port.exchange(0x1002);
    out[3] = port.blob("stream", 6);
}

KERNEL write(const char *text) { Port(2).blob(text, 3 * lane() + 1); }

KERNEL allocate(u64 *out) {
    auto block = (volatile u64 *)Port(10).exchange(100);
    block[11] = 42;
    out[0] = block[11];
    out[1] = Port(10).exchange(1ul << 60);
    Port(11).post((u64)block);
}

KERNEL slab(u64 *out, u64 size) {
    *out = Port(10).exchange(size);
    ((volatile char *)*out)[size - 1] = 1;
    Port(11).exchange(*out);
}

// As in the library, nothing waits for the answer to the last round.
KERNEL leave(int opcode, int status) {
    Port port(opcode);
    port.exchange(0);
    port.post(status);
}

KERNEL trap_in_a_request() {
    Port(5).blob("before", 6);
    Port port(2);
    port.exchange(1000);
    __builtin_trap();
}
