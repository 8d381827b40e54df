//! Giving up on a connection that goes silent. The HTTP client can limit only a download's whole time.

use std::{
    io::{self, Cursor, Read},
    sync::mpsc::{self, Receiver, RecvTimeoutError},
    time::Duration,
};

/// Reads on a thread of its own, and fails if nothing arrives for `patience`.
pub(super) struct Watchdog {
    chunks: Receiver<io::Result<Vec<u8>>>,
    current: Cursor<Vec<u8>>,
    patience: Duration,
}

impl Watchdog {
    pub fn new(mut source: impl Read + Send + 'static, patience: Duration) -> io::Result<Watchdog> {
        let (sender, chunks) = mpsc::sync_channel(16);
        std::thread::Builder::new().name("zmlc-download".into()).spawn(move || {
            let mut buffer = vec![0; 1 << 17];
            loop {
                let chunk = source.read(&mut buffer).map(|len| buffer[..len].to_vec());
                let more = chunk.as_ref().is_ok_and(|chunk| !chunk.is_empty());
                if sender.send(chunk).is_err() || !more {
                    break;
                }
            }
        })?;
        Ok(Watchdog { chunks, current: Cursor::default(), patience })
    }
}

impl Read for Watchdog {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(match self.chunks.recv_timeout(self.patience) {
                Ok(chunk) => chunk?,
                Err(RecvTimeoutError::Disconnected) => Vec::new(),
                Err(RecvTimeoutError::Timeout) => {
                    let message = format!("nothing arrived for {} s", self.patience.as_secs());
                    return Err(io::Error::new(io::ErrorKind::TimedOut, message));
                }
            });
        }
        self.current.read(out)
    }
}
