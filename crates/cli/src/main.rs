//! The `paceline` command.

fn main() -> std::process::ExitCode {
    paceline_cli::run(std::env::args_os().skip(1).collect()).into()
}
