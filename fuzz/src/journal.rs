#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| resurge_fuzz::journal(bytes));
