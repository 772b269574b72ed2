//! `git apply` turns the host's directory into the sandbox's with what `diff --patch` prints.

use super::*;

const PATCH: DiffOptions = DiffOptions {
    scope: Scope { paths: &[], excludes: &[], gitignore: false, keep_owners: false },
    since: None,
    detail: Detail::Patch,
    no_renames: false,
};

/// Applies the patch to a copy of the host's directory, compares the copy with the sandbox, and returns the patch.
#[track_caller]
fn check_patch(staged: &Staged, options: DiffOptions) -> String {
    let patch: String = staged.diff(options).0.into_iter().map(|entry| entry.patch.unwrap()).collect();
    fs::write(staged.path("patch"), &patch).unwrap();
    staged.run("", "rm -rf copy; cp -a host copy; cd copy; git apply -p2 --allow-empty ../patch || { cat ../patch >&2; false; }");
    assert_eq!(staged.contents("copy"), staged.contents("sandbox"), "{patch}");
    patch
}

#[test]
fn git_takes_binaries_modes_links_renames_and_odd_names() {
    let staged = Staged::new(
        r#"printf 'a\0b' | tee changed.png deleted.png > mode.png; head -c 3000000 /dev/urandom > large
        printf 'a\r\nb\r\n' > crlf; printf 'a\nb' | tee unended > ended; printf '\xef\xbb\xbfa\n' > bom; printf 'caf\xe9\n' > latin1
        seq 50 > 'old name'; seq 100 200 > edited; (printf '\0'; seq 300 400) > blob; seq 1000000 > long
        ln -s a link; ln -s a was-link; echo a | tee was-file script > emptied; touch empty; mkdir dir; echo in > dir/f"#,
    );
    staged.inside(
        r#"printf 'c\0d' > changed.png; printf '\0new' > added.png; rm deleted.png empty; chmod +x mode.png script; echo >> large
        printf 'a\r\nc\r\n' > crlf; printf 'a\nc' > unended; echo >> ended; echo b >> bom; printf 'th\xe9\n' > latin1
        mv 'old name' 'né"w'; mv edited moved; echo more >> moved; chmod +x moved; mv blob blob2; echo more >> blob2; mv dir renamed
        echo end >> long; ln -sfn b link; rm was-link was-file; echo b > was-link; ln -s b was-file; : > emptied; touch 'new empty'
        for name in $'tab\t' $'line\nfeed' $'\xff' 'back\slash' ' -x ' 日本; do echo "+$name" | tr -d '\377' > "$name"; done"#,
    );
    let patch = check_patch(&staged, PATCH);
    assert_eq!(patch.matches("\nrename from ").count(), 4, "{patch}");
    assert!(
        patch.contains("\n++日本\n") && patch.contains("\n 1000000\n+end\n") && patch.contains("\n+c\r\n")
    );

    let without_renames = check_patch(&staged, DiffOptions { detail: Detail::PatchPerPath, ..PATCH });
    assert!(!without_renames.contains("\nrename from "));
}

#[test]
fn git_reverses_a_binary_patch() {
    let staged = Staged::new(r"printf 'a\0b' | tee changed > deleted");
    staged.inside(r"printf 'c\0d' > changed; printf '\0' > added; rm deleted");
    check_patch(&staged, PATCH);
    staged.run("copy", "git apply -p2 --reverse ../patch");
    assert_eq!(staged.contents("copy"), staged.contents("host"));
}

#[test]
fn git_takes_the_patch_of_random_changes() {
    let mut random = fastrand::Rng::with_seed(14);
    let mut rename_count = 0;
    for _ in 0..40 {
        let staged = Staged::new(&random_changes(&mut random, 25));
        staged.inside(&random_changes(&mut random, 10));
        rename_count += check_patch(&staged, PATCH).matches("\nrename from ").count();
    }
    assert!(rename_count > 3, "{rename_count}");
}

#[test]
fn a_commit_in_the_sandbox_stays_out_of_the_patch_unless_it_is_named() {
    let staged = Staged::new(&format!("echo 1 > a; {COMMIT_ALL}"));
    staged.inside("echo 2 > a; git commit -qam second; echo evil > .git/hooks/pre-push");
    let (entries, summary) = staged.diff(PATCH);
    fs::write(staged.path("patch"), entries.into_iter().filter_map(|entry| entry.patch).collect::<String>())
        .unwrap();
    assert_eq!(staged.on_host("git apply -p2 ../patch; git status --short"), " M a");
    assert!(matches!(summary.warnings[..], [Warning::DotGitNotInPatch(4..)]), "{summary:?}");

    let scope = Scope { paths: &["/src/.git/hooks".into()], ..Scope::default() };
    assert!(staged.diff(DiffOptions { scope, ..PATCH }).0[0].patch.as_ref().unwrap().ends_with("\n+evil\n"));
}

#[test]
fn a_stat_has_the_counts_of_git() {
    let staged =
        Staged::new(&format!(r"seq 9 > a; seq 20 60 > b; echo x > c; printf '\0' > d; {COMMIT_ALL}"));
    staged.inside("sed -i '2d; 5s/^/x/' a; mv b e; echo 61 >> e; rm c; echo >> d; printf 'p\nq' > f");
    let expected = staged.inside("git add -A; git diff --cached --numstat | cut -f1,2");
    let scope = Scope { excludes: &[".git".parse().unwrap()], ..Scope::default() };
    let (entries, _) = staged.diff(DiffOptions { scope, detail: Detail::Stat, ..PATCH });
    let numstat = |entry: &DiffEntry| match entry.lines {
        Some(LineCounts { insertions, deletions }) => format!("{insertions}\t{deletions}"),
        None => "-\t-".into(),
    };
    let counts: Vec<_> = entries.iter().filter(|entry| entry.renamed_to.is_none()).map(numstat).collect();
    assert_eq!(counts.join("\n"), expected);
}
