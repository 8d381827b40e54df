//! Trying again after a passing failure, on the schedule of `huggingface_hub`.

use std::time::Duration;

use ureq::http::Response;

use crate::error::Fault;

const RETRIES: u32 = 5;
/// Nobody waits for a server that asks for more.
const LONGEST: Duration = Duration::from_secs(600);

pub(super) enum Failure {
    /// No answer: the cache may stand in.
    Unreachable(String),
    /// Likewise, but worth another try, after the pause that the server asks for if it does.
    Passing(String, Option<Duration>),
    /// It takes another token. The cache may stand in.
    Denied(String),
    Refused(Fault),
}

impl Failure {
    /// The failure that this response is, if it may pass.
    pub fn passing<B>(response: &Response<B>) -> Option<Failure> {
        let header = |name| response.headers().get(name)?.to_str().ok();
        // Such as `"resolvers";r=0;t=55`: no requests remain for 55 seconds.
        let reset = header("ratelimit").filter(|it| it.split(';').any(|part| part.trim() == "r=0"));
        let reset = reset.and_then(|it| it.split(';').find_map(|it| it.trim().strip_prefix("t=")));
        let seconds = reset.or(header("retry-after")).and_then(|it| it.trim().parse().ok());
        let status = response.status().as_u16();
        matches!(status, 408 | 429 | 500..)
            .then(|| Failure::Passing(format!("HTTP {status}"), seconds.map(Duration::from_secs)))
    }
}

/// The pauses between the tries of one request.
pub(super) struct Backoff {
    unit: Duration,
    failures: u32,
}

impl Backoff {
    /// It pauses for 1, 2, 4, 8 and 8 times `unit`.
    pub fn new(unit: Duration) -> Backoff {
        Backoff { unit, failures: 0 }
    }

    /// Starts counting again, after some progress.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Returns when it is time for the next try, or gives `failure` back if there is to be none.
    pub fn wait(&mut self, failure: Failure) -> Result<(), Failure> {
        match failure {
            Failure::Passing(why, asked) if self.failures < RETRIES && asked <= Some(LONGEST) => {
                let units = 1 << self.failures.min(3);
                let pause = asked.map_or(self.unit * units, |asked| asked + self.unit);
                self.failures += 1;
                tracing::warn!("{why}; trying again in {} s", pause.as_secs());
                std::thread::sleep(pause);
                Ok(())
            }
            last => Err(last),
        }
    }
}
