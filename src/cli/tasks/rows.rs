//! Writing embeddings, a row for each input.

use std::{
    io::{self, BufWriter, Write},
    time::{Duration, Instant},
};

use indicatif::{ProgressBar, ProgressStyle};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    Numbers,
    Json,
    JsonLines,
    Bytes,
}

pub(super) struct Rows<'a> {
    out: BufWriter<&'a mut dyn Write>,
    format: Format,
    dimension: usize,
    count: usize,
    pub progress: Progress,
}

impl<'a> Rows<'a> {
    pub fn new(out: &'a mut dyn Write, format: Format, dimension: usize) -> Rows<'a> {
        Rows { out: BufWriter::new(out), format, dimension, count: 0, progress: Progress::new() }
    }

    /// An input that failed keeps its row, as `null` or as NaNs.
    pub fn add(&mut self, vectors: &[Option<Vec<f32>>]) -> io::Result<()> {
        let (out, missing) = (&mut self.out, vec![f32::NAN; self.dimension]);
        self.progress.bar.suspend(|| {
            for vector in vectors {
                let mut values = vector.as_ref().unwrap_or(&missing).iter();
                match self.format {
                    Format::Numbers => {
                        writeln!(out, "{}", Vec::from_iter(values.map(f32::to_string)).join(" "))
                    }
                    Format::Json => write!(
                        out,
                        "{}{}",
                        if self.count == 0 { "[" } else { "," },
                        serde_json::to_string(vector)?
                    ),
                    Format::JsonLines => writeln!(out, "{}", serde_json::to_string(vector)?),
                    Format::Bytes => {
                        values.try_for_each(|value| out.write_all(&value.to_le_bytes()))
                    }
                }?;
                self.count += 1;
            }
            out.flush()
        })
    }

    pub fn finish(mut self) -> io::Result<usize> {
        self.progress.bar.finish_and_clear();
        if self.format == Format::Json {
            writeln!(self.out, "{}]", if self.count == 0 { "[" } else { "" })?;
        }
        self.out.flush().map(|()| self.count)
    }
}

/// A running count on a terminal, and a line now and then anywhere else.
pub(super) struct Progress {
    bar: ProgressBar,
    reported: Instant,
}

impl Progress {
    fn new() -> Progress {
        let style = ProgressStyle::with_template("embedded {human_pos} inputs in {elapsed}");
        let bar = ProgressBar::no_length()
            .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()));
        Progress { bar, reported: Instant::now() }
    }

    pub fn add(&mut self, count: usize) {
        self.bar.inc(count as u64);
        if self.bar.is_hidden() && self.reported.elapsed() >= Duration::from_secs(5) {
            tracing::info!("embedded {} inputs", self.bar.position());
            self.reported = Instant::now();
        }
    }
}
