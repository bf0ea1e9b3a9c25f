//! `doctor`, and its report.

use crate::common::Folder;
use serde_json::Value;
use tilegrad_native::Kernel;

#[test]
fn doctor_checks_every_cpu_kernel() {
    let folder = Folder::new();
    let lines = folder.run("doctor --device cpu --no-timing --json").succeeds().lines();
    assert_eq!(lines.len(), 1 + Kernel::available().len());
    assert!(lines[1..].iter().all(|line| line["passed"] == true && line["checks"].as_array().unwrap().len() > 15));
    folder.run("doctor --kernel abacus --device cpu").fails(2, &["abacus", "portable"]);
    folder.run("doctor --threads 0 --device cpu").fails(2, &["--threads"]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_kernel_that_crashes_or_hangs_is_a_line_of_the_report() {
    for (signal, limit, message) in [("ILL", 90, "SIGILL"), ("STOP", 5, "did not end within 5 s")] {
        let folder = Folder::new();
        // The first child is the portable kernel's.
        let outcome = folder.shell(&format!(
            "\"$TILEGRAD\" doctor --device cpu --json --time-limit {limit} &
             until child=$(cat /proc/$!/task/$!/children) && grep -qs probe /proc/${{child% }}/cmdline; do :; done
             kill -{signal} $child; wait $!"
        ));
        let lines = outcome.fails(1, &["portable"]).lines();
        assert_eq!((lines.len(), &lines[1]["passed"]), (1 + Kernel::available().len(), &false.into()));
        crate::common::assert_contains(lines[1]["error"].as_str().unwrap(), &[message]);
        assert!(lines[2..].iter().all(|line| line["passed"] == true));
    }
}

#[test]
#[ignore = "takes a quarter of a minute"]
fn the_report_has_checks_peaks_the_ladder_and_a_step_and_no_paths() {
    let folder = Folder::new();
    folder.write("notes", "mine");
    folder.run("doctor --report notes").fails(1, &["notes exists"]);
    folder.write("report.json", "{\"tilegrad_report\": 1}");
    folder.run("doctor --report report.json --device cpu").succeeds();
    let text = folder.read_text("report.json");
    let report: Value = serde_json::from_str(&text).unwrap();
    let kernels = report["kernels"].as_array().unwrap();
    assert_eq!((kernels.len(), &kernels[0]["kernel"]), (Kernel::available().len(), &Kernel::best().name().into()));
    assert!(kernels.iter().all(|kernel| kernel["passed"] == true && kernel["peak_gflops"].as_f64() > Some(0.0)));
    assert!(report["ladders"][0]["results"].as_array().unwrap().len() >= 4);
    assert!(report["training"][0]["results"][0]["step_ms"].as_f64() > Some(0.0));
    assert!(!text.contains(folder.path("").file_name().unwrap().to_str().unwrap()));
}

#[test]
#[ignore = "is timed, though only loosely"]
fn no_kernel_passes_its_own_peak() {
    for kernel in Kernel::available() {
        let command = format!("bench matmul 256x256x256 --millis 30 --threads 1 --kernel {kernel} --json");
        let is_below = |result: Value| result["gflops"].as_f64() <= result["peak_gflops"].as_f64();
        assert!((0..5).any(|_| is_below(Folder::new().run(&command).json())), "{kernel}");
    }
}
