//! Reads a text file a block at a time, whatever its byte-order mark and line ends.

use std::io::Read;

use anyhow::{Result, ensure};
use encoding_rs::{Decoder, DecoderResult, UTF_8};

/// The text that is used when no file is given.
pub const SAMPLE: &str = include_str!("sample.txt");

const BLOCK_BYTES: u64 = 32 * 1024;

/// The pieces of a text in UTF-8, or in UTF-16 with a byte-order mark, with `\n` for every line end.
/// A text that is empty, blank or undecodable ends in an error.
pub struct TextReader<R> {
    bytes: R,
    block_bytes: u64,
    decoder: Decoder,
    line: usize,
    after_return: bool,
    blank: bool,
    finished: bool,
}

impl<R: Read> TextReader<R> {
    /// Starts at the beginning of `bytes`.
    pub fn new(bytes: R) -> Self {
        Self {
            bytes,
            block_bytes: BLOCK_BYTES,
            // This decoder follows a byte-order mark, and drops it.
            decoder: UTF_8.new_decoder(),
            line: 1,
            after_return: false,
            blank: true,
            finished: false,
        }
    }

    fn read_piece(&mut self) -> Result<String> {
        let mut block = Vec::new();
        let mut bytes = self.bytes.by_ref().take(self.block_bytes);
        self.finished = bytes.read_to_end(&mut block)? == 0;

        let decoder = &mut self.decoder;
        let room = decoder.max_utf8_buffer_length_without_replacement(block.len());
        let mut decoded = String::with_capacity(room.expect("a block is small"));
        let (outcome, _) =
            decoder.decode_to_string_without_replacement(&block, &mut decoded, self.finished);

        let piece = self.with_unix_line_ends(&decoded)?;
        ensure!(
            outcome == DecoderResult::InputEmpty,
            "line {} is not valid {}; save the file as UTF-8",
            self.line,
            self.decoder.encoding().name()
        );
        self.blank &= piece.trim().is_empty();
        ensure!(!(self.finished && self.blank), "it is empty");
        Ok(piece)
    }

    fn with_unix_line_ends(&mut self, decoded: &str) -> Result<String> {
        let mut piece = String::with_capacity(decoded.len());
        for c in decoded.chars() {
            ensure!(
                c != '\0',
                "line {} holds a NUL, so this is binary data, UTF-32, or UTF-16 with no \
                 byte-order mark; save the file as UTF-8",
                self.line
            );
            match c {
                '\n' if self.after_return => {}
                '\n' | '\r' => {
                    piece.push('\n');
                    self.line += 1;
                }
                _ => piece.push(c),
            }
            self.after_return = c == '\r';
        }
        Ok(piece)
    }
}

impl<R: Read> Iterator for TextReader<R> {
    type Item = Result<String>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.finished {
            return None;
        }
        let piece = self.read_piece();
        self.finished |= piece.is_err();
        Some(piece)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "naïve 🦀\n\n語 and more\n";

    fn read(bytes: &[u8], block_bytes: u64) -> Result<String> {
        let mut reader = TextReader::new(bytes);
        reader.block_bytes = block_bytes;
        reader.collect()
    }

    fn utf16(text: &str, order: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(order).collect()
    }

    #[test]
    fn every_encoding_and_line_end_reads_alike_wherever_the_blocks_end() -> Result<()> {
        for line_end in ["\n", "\r\n", "\r"] {
            let plain = TEXT.replace('\n', line_end);
            let marked = format!("\u{feff}{plain}");
            let little = utf16(&marked, u16::to_le_bytes);
            let big = utf16(&marked, u16::to_be_bytes);
            for bytes in [plain.as_bytes(), marked.as_bytes(), &little, &big] {
                for block_bytes in [1, 2, 3, 7, BLOCK_BYTES] {
                    assert_eq!(read(bytes, block_bytes)?, TEXT, "{bytes:?}");
                }
            }
        }
        Ok(())
    }

    #[test]
    fn a_text_that_cannot_be_read_is_an_error_with_its_cause() {
        let cases: [(&[u8], &str); 7] = [
            (b"", "it is empty"),
            (b"\xef\xbb\xbf", "it is empty"),
            (b" \r\n\t", "it is empty"),
            (b"one\r\ncaf\xe9 noir", "line 2 is not valid UTF-8"),
            (b"cut short \xe8\xaa", "line 1 is not valid UTF-8"),
            (b"\xff\xfea\0b", "line 1 is not valid UTF-16LE"),
            (b"a\0b\0", "UTF-16 with no byte-order mark"),
        ];
        for (bytes, cause) in cases {
            for block_bytes in [1, BLOCK_BYTES] {
                let error = read(bytes, block_bytes).unwrap_err().to_string();
                assert!(error.contains(cause), "{bytes:?}: {error}");
            }
        }
    }
}
