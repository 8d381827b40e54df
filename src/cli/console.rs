//! What every command does alike: logging, printing and exiting.

use std::{
    fmt,
    io::{self, Write},
    process::ExitCode,
};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::{
    filter::Targets,
    fmt::{FmtContext, FormatEvent, FormatFields, format::Writer},
    prelude::*,
    registry::LookupSpan,
};

/// The target of events that say how many bytes of a file have come, of how many.
const PROGRESS: &str = "progress";

/// The failure of a child process that has already explained itself.
#[derive(Debug)]
pub(super) struct Reported;

impl fmt::Display for Reported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a child process failed")
    }
}

impl std::error::Error for Reported {}

pub(super) fn run(command: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    let level = std::env::var("ZMLC_LOG")
        .ok()
        .filter(|level| !level.is_empty())
        .and_then(|level| level.parse().ok());
    // The Python module asks for lines from which it draws its own bars.
    let progress = std::env::var_os("ZMLC_PROGRESS_LINES").map(|_| Level::DEBUG);
    let wanted =
        Targets::new().with_default(level.unwrap_or(Level::INFO)).with_target(PROGRESS, progress);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .log_internal_errors(false)
        .event_format(Plain);
    let _ = tracing_subscriber::registry().with(lines).with(wanted).try_init();
    let Err(error) = command() else { return ExitCode::SUCCESS };
    // A reader such as `head` has all that it wanted.
    if error
        .downcast_ref::<io::Error>()
        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    if !error.is::<Reported>() {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    if super::worker::is_worker() { super::worker::EXPLAINED.into() } else { ExitCode::FAILURE }
}

/// Log lines as a compiler prints them: no time, and a level only if it is unusual.
struct Plain;

impl<S: Subscriber + for<'a> LookupSpan<'a>, N: for<'a> FormatFields<'a> + 'static>
    FormatEvent<S, N> for Plain
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        writer.write_str(match *event.metadata().level() {
            Level::ERROR => "error: ",
            Level::WARN => "warning: ",
            Level::INFO => "",
            _ if event.metadata().target() == PROGRESS => "progress: ",
            _ => "debug: ",
        })?;
        context.format_fields(writer.by_ref(), event)?;
        writeln!(writer)
    }
}

/// `println!` that returns an error instead of panicking when stdout is closed.
macro_rules! say {
    ($($format:tt)*) => {
        std::io::Write::write_fmt(&mut std::io::stdout(), format_args!("{}\n", format_args!($($format)*)))
    };
}
pub(super) use say;

pub(super) fn say_json(value: &serde_json::Value) -> anyhow::Result<()> {
    Ok(say!("{value}")?)
}

pub(super) fn bytes(count: u64) -> indicatif::DecimalBytes {
    indicatif::DecimalBytes(count)
}
