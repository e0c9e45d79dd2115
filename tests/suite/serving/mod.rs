//! The decode step of docs/serving.md, which as a doc test could not be carried to a GPU.

#[cfg(feature = "cuda")]
mod decode_step;
#[cfg(feature = "cuda")]
mod replays;

#[test]
fn the_manual_shows_the_step_that_is_tested() {
    let manual = include_str!("../../../docs/serving.md");
    assert!(manual.contains(include_str!("decode_step.rs")));
}
