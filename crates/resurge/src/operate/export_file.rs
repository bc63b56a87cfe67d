//! Reads an export, a line at a time.

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use resurge_core::letters::{LINE_BYTES_MAX, Letter};
use resurge_core::record::Payload;

use crate::Error;

/// A file of records in JSON Lines, as `dlt export` and `skip --save` write them.
pub struct ExportFile {
    path: PathBuf,
    reader: BufReader<File>,
    line: Vec<u8>,
    number: u64,
    payload: Payload,
}

impl ExportFile {
    /// Opens it.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file =
            File::open(path).map_err(|error| Error::Refused(format!("can't read {}: {error}", path.display())))?;
        let reader = BufReader::with_capacity(1 << 16, file);
        Ok(Self { path: path.to_owned(), reader, line: Vec::new(), number: 0, payload: Payload::default() })
    }

    /// The next record, with the number of its line. Blank lines are passed over.
    pub fn read(&mut self) -> Result<Option<(u64, Letter<'_>)>, Error> {
        let Self { path, reader, line, number, payload } = self;
        loop {
            *number += 1;
            let at = *number;
            let faulty = |cause: String| Error::Refused(format!("{}:{at}: {cause}", path.display()));
            line.clear();
            match reader
                .take(LINE_BYTES_MAX as u64 + 1)
                .read_until(b'\n', line)
                .map_err(|error| faulty(error.to_string()))?
            {
                0 => return Ok(None),
                length if length > LINE_BYTES_MAX => {
                    return Err(faulty("the line is longer than 256 MiB; each must be one record".to_owned()));
                }
                _ => {}
            }
            let text = str::from_utf8(line).ok().filter(|text| !text.contains('\0'));
            let text = text.ok_or_else(|| faulty("it is not UTF-8 text; save the file as UTF-8".to_owned()))?;
            let text = text.trim_start_matches('\u{feff}').trim();
            if !text.is_empty() {
                let help = "each line must be one record, as `resurge dlt export` writes it";
                let letter =
                    Letter::import(text.as_bytes(), payload).map_err(|cause| faulty(format!("{cause}; {help}")))?;
                return Ok(Some((at, letter)));
            }
        }
    }
}
