// What cuDNN needs around attention over sequences of many lengths. sequences.py launches these.

constexpr int MAX_RAGGED = 9;  // Arrays, in the backward pass.

struct Tables {
    long long sequences;
    long long documents;  // In each item, if `given` has their boundaries. Else it has lengths.
    long long queries;
    long long pitch;  // The bytes from one table to the next.
    long long arrays;
    struct { long long item, row; } strides[MAX_RAGGED];
};

// Each sequence's count of queries, its count of keys, and then its offset in each array.
extern "C" __global__ void oprt_SequenceTables(const int* given, char* tables, Tables t) {
    const long long at = blockIdx.x * 1LL * blockDim.x + threadIdx.x;
    if (at > t.sequences) return;
    const long long item = t.documents ? at / t.documents : at;
    int first = 0;
    if (at < t.sequences) {
        if (t.documents) first = given[at + item];
        const int keys = t.documents ? given[at + item + 1] - first : given[at];
        reinterpret_cast<int*>(tables)[at] = t.documents ? keys : t.queries;
        reinterpret_cast<int*>(tables + t.pitch)[at] = keys;
    }
#pragma unroll
    for (int array = 0; array < MAX_RAGGED; ++array) {
        auto offsets = reinterpret_cast<long long*>(tables + (2 + array) * t.pitch);
        if (array < t.arrays) offsets[at] = item * t.strides[array].item + first * t.strides[array].row;
    }
}

struct Unused {
    long long is_for_keys;  // If not, only an item with no keys has unused rows.
    long long heads, rows, width;  // The width, and the strides, count 16 bytes at a time.
    long long item_stride, head_stride, row_stride;
};

// Zeros for the rows that cuDNN does not write. blockIdx.x is the item.
extern "C" __global__ void oprt_ClearUnused(const int* lengths, int4* array, Unused u) {
    const int length = lengths[blockIdx.x];
    const int first = u.is_for_keys || !length ? length : u.rows;
    const unsigned width = u.width, heads = u.heads, count = (u.rows - first) * heads * width;
    array += blockIdx.x * u.item_stride + first * u.row_stride;
    for (unsigned at = blockIdx.y * blockDim.x + threadIdx.x; at < count; at += gridDim.y * blockDim.x) {
        const unsigned head = at / width % heads, row = at / width / heads;
        array[row * u.row_stride + head * u.head_stride + at % width] = int4{};
    }
}
