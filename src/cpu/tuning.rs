//! Every threshold of the CPU's tiling, with its reason. None depends on the number of threads.

/// The vectors in a usual tile. Two such tiles fit the L1 cache.
pub const TILE: usize = 256;
/// The most vectors in a tile, so that a row that is not much longer is still read only once.
pub const LONG_TILE: usize = 512;
/// The widest row that stays in a buffer from the fold to the store, where reading it back from L2
/// or L3 is faster than computing it again. A wider one is worth two threads.
pub const KEPT_ROW: usize = 2 * PER_THREAD;
/// The same with AVX-512, as bytes of output. It computes a row again faster than L3 gives it back, so
/// the buffer must fit L2 beside the row, its output and the next row.
pub const KEPT_BYTES: usize = 1 << 18;
/// The columns in a chunk of a long column reduce. Each is a stream for the hardware prefetcher.
pub const STREAMS: usize = 128;
/// The short segments in a tile. Each is a stream too, and none is longer than a vector.
pub const JOINED_SEGMENTS: usize = 16;
/// The elements whose input and output fit the L2 cache together.
pub const CACHED: usize = 1 << 16;
/// The prefetch distance along a row: enough to cover the memory's latency.
pub const PREFETCH_BYTES: usize = 2048;
/// Adjacent groups of a column reduce share cache lines and pages, so up to this many take each
/// chunk in turn.
pub const BLOCK_GROUPS: usize = 32;
/// The dense pass finalizes rows of up to this many vectors together, one in each lane.
pub const SHORT_ROW: usize = 32;
/// The fewest vectors in a row that repay finalizing it alone.
pub const LONE_ROW: usize = 12;
/// The fewest adjacent rows for which a column reduce gains from pairs of AVX2 registers.
pub const PAIRED_REGISTER_ROWS: usize = 32;
/// The most vectors of adjacent rows in a panel: enough of each column for the memory to stream it.
pub const PANEL: usize = 64;
/// The columns that a panel sums at once. More could be too many lines for one set of the cache.
pub const PANEL_COLS: usize = 4;
/// The widest row in a panel. Wider ones need to be shared among threads, and a tree for their sums.
pub const PANEL_WIDTH: usize = 4096;
/// With fewer lines, a matrix of single columns is walked: what `columns` does for each one would outweigh them.
pub const LEAST_LINES: usize = 64;
/// A longer segment repays a tile of its own, and so is not taken as a group of columns.
pub const GROUP_COLS: usize = 256;
/// The fewest elements that are worth waking a thread for.
pub const PER_THREAD: usize = 1 << 17;
/// What a row costs however short it is, in elements.
pub const PER_ROW: usize = 16;
/// The most splits of a row that threads fold apart, since each keeps a state until all are done.
pub const SPLITS: usize = 64;
/// A long chain of merges rounds too often, so beyond this many chunks they form a tree.
pub const CHAIN: usize = 16;
