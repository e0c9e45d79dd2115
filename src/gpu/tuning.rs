//! Every threshold of the plan, with its reason. They were measured on an H100.

/// Routes that the thresholds alone cannot send a small input down. Only tests force them.
#[derive(Clone, Copy, Debug)]
pub struct Forced {
    pub all_options: bool,
    /// No vector loads, and no column reduce.
    pub strided: bool,
    pub uncached: bool,
    /// Clusters hold their rows, however few those are.
    pub held: bool,
}

impl Forced {
    pub const NOTHING: Self = Self {
        all_options: false,
        strided: false,
        uncached: false,
        held: false,
    };
}

macro_rules! table {
    ($($(#[doc = $reason:literal])+ $name:ident: $value:expr,)+) => {
        #[derive(Clone, Copy, Debug)]
        pub struct Tuning {
            $($(#[doc = $reason])+ pub $name: usize,)+
            pub forced: Forced,
        }

        impl Tuning {
            pub const TUNED: Self = Self { $($name: $value,)+ forced: Forced::NOTHING };

            #[cfg(feature = "test-hooks")]
            pub fn threshold(&mut self, name: &str) -> Option<&mut usize> {
                match name {
                    $(stringify!($name) => Some(&mut self.$name),)+
                    _ => None,
                }
            }
        }
    };
}

table! {
    // Short rows.
    /// A thread takes a row of up to this width alone, if a variant has room for it.
    tiny_cols: 32,
    /// It loops over as many rows as it takes to have this much. With more, fewer loads are in flight.
    tiny_bytes: 32,
    /// A row is short if this many threads hold it, in one fragment each.
    short_threads: 16,
    /// A wider row would take a whole warp, which pays only if it keeps this many lanes busy.
    short_warp_threads: 23,
    /// The block that rows of up to a warp share. With smaller ones, the launch rate limits the narrowest.
    shared_block: 128,
    /// A warp may loop over this many sets of short rows, to pay for its set-up and its sum only once.
    short_iterations: 4,
    /// It loops less if fewer waves than this would be left, since the last wave is partly idle.
    iteration_waves: 4,
    /// A mask of this size leaves L2 before its next use, unless the blocks that share it run together.
    interleaved_elements: 1 << 21,
    /// A shorter unaligned row is mostly head and tail, so vector loads gain nothing.
    unaligned_bytes: 48,

    // Threads for a row.
    /// With fewer, stores are poorly coalesced, which costs more than for loads, which the cache joins.
    store_threads: 4,
    /// Coalescing is not worth a further thread that would have under half this many packs.
    thread_packs: 6,
    /// A thread that caches its share of a row takes at least this much, to pay for its set-up.
    thread_bytes: 96,
    /// The same where that set-up is costly, as it is with options or row packs.
    costly_thread_bytes: 256,

    // Column reduces, in which adjacent threads take adjacent rows.
    /// From this width on a block takes half as many rows, or the cluster that caches them gets too large.
    long_column_reduce: 2048,
    /// Rows of f32 are packed up to this width, where single elements would fill half a fragment.
    f32_row_pack_cols: 16,
    /// Segments of up to this size are walked as subrows, since their set-up would outweigh them.
    subrow_bytes: 256,
    /// With fewer segments, the subrows' states would be nearly as large as the input.
    subrow_segments: 32,

    // Rows that are cached between the fold and the store.
    /// The usual block. With several to a multiprocessor, one loads while another stores.
    cached_block: 128,
    /// Kernels with options have room for fewer threads, and share them among this many blocks.
    options_blocks: 4,
    /// The block for a row that a cluster of those cannot cache, or when the GPU is nearly idle.
    max_block: 512,

    // Rows that are streamed, since nothing is stored or they are read twice.
    /// The largest block.
    streaming_block: 256,
    /// The same with options, whose registers would leave room for only two such blocks.
    options_streaming_block: 64,
    /// A thread takes this many fragments, to amortise the reduction.
    streaming_fragments: 2,
    /// The same for strided access, whose column reduce costs more.
    strided_streaming_fragments: 32,
    /// It takes fewer if fewer waves than this would be left, since the last wave is partly idle.
    min_waves: 2,

    // Splitting a row among blocks.
    /// A split leaves each thread at least this many fragments, to pay for merging its state.
    split_fragments: 4,
    /// The same in a cluster that stores nothing, whose blocks would otherwise mostly wait at its barrier.
    read_only_split_fragments: 8,
    /// A smaller split is not worth a block, unless it has a fragment for each thread.
    split_bytes: 8192,
    /// The largest cluster. Larger ones wait longer to be scheduled.
    cluster: 16,
    /// The same for long splits that store nothing. Beyond it, a second launch merges them faster.
    read_only_cluster: 2,
    /// Rows are split among a cluster until there are this many waves, so that the last costs little.
    cluster_waves: 4,
    /// The same for splits that a second launch merges, which costs each block less than a cluster.
    split_waves: 8,
    /// On an idle GPU, more fragments a thread than this take longer than a second launch.
    one_launch_fragments: 8,
    /// Each merge rounds, so a row is split before a thread would fold more fragments than this.
    serial_fragments: 256,
    /// With more partial states a thread, a launch of their own merges them once for all blocks.
    gather_partials: 2,
    /// One block adds up this many partial results sooner than a further launch would start.
    block_partials: 8192,

    // Kernels that hold rows of several segments, or loop over rows.
    /// What a block usually holds of each input. With many to a multiprocessor, some load while others compute.
    held_bytes: 28_672,
    /// The most that a block of the largest cluster holds. With more, a second read is faster.
    max_held_bytes: 147_456,
    /// A norm's shorter row, if it is not whole packs, spends more on its edges than the short walk does on staging.
    edged_cols: 120,
    /// The block of a cluster that holds a norm's row. While it waits, its multiprocessor runs others.
    cluster_block: 256,
    /// Rows get more threads than they need, until each multiprocessor has this many.
    spread_threads: 128,
    /// A block takes this many strips of columns, to write fewer partial gradients. The memory is faster with few.
    max_iterations: 4,
    /// The same for the tiles of a strip that is read twice.
    max_tiles: 2,
    /// Copies of under 16 bytes pass through L1, which shrinks as shared memory grows. So with those, the blocks
    /// of one multiprocessor hold at most this much.
    narrow_copy_bytes: 170_000,
}

#[cfg(feature = "test-hooks")]
thread_local! {
    pub static TUNING: std::cell::Cell<Tuning> = const { std::cell::Cell::new(Tuning::TUNED) };
}

impl Tuning {
    pub fn current() -> Self {
        #[cfg(feature = "test-hooks")]
        return TUNING.get();
        #[cfg(not(feature = "test-hooks"))]
        Self::TUNED
    }
}
