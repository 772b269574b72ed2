//! Commands that reach a container's files from the host.

scenarios! {
    a_bind_mount: r#"echo host > in; once 'cat /w/in; echo guest > /w/out; ! touch /ro/f 2>/dev/null' -v "$PWD:/w" -v "$PWD:/ro:ro"; cat out"# => "host\nguest";
    a_named_volume: "later docker volume rm data; once 'echo kept > /etc/f' -v data:/etc; once 'cat /v/f; head -1 /v/group' -v data:/v" => "kept\nroot:x:0:";
    cp_while_running: r#"idle; mkdir -p tree/sub; head -c 700000 /dev/urandom > tree/sub/big; ln -s sub/big tree/link; chmod 750 tree/sub
        docker cp -q tree box:/tree; inside 'stat -c %a /tree/sub; echo more > /tree/new'
        docker cp -q box:/tree back; cat back/new; readlink back/link; cmp back/sub/big tree/sub/big"# => "750\nmore\nsub/big";
    cp_never_reaches_the_hosts_files: r#"echo host > secret; idle; inside "mkdir -p $PWD; echo guest > $PWD/secret; ln -s $PWD /link"
        echo new > new; docker cp -q box:/link/secret got; cat got; docker cp -q new box:/link/secret; quietly pause box
        docker cp -q box:/link/secret got; quietly unpause box; cat got secret; inside "cat $PWD/secret""# => "guest\nnew\nhost\nnew";
    cp_through_links: "idle; inside 'mkdir /usr; mv /home /usr; ln -s usr/home /home; echo in > /home/f; ln -s /home/f /root/up'
        docker cp -q box:/home/f a; docker cp -qL box:/root/up b; docker cp -q box:/root/up c; cat a b; readlink c" => "in\nin\n/home/f";
    cp_while_paused: "idle; inside 'echo out > /out'; quietly pause box; docker cp -q box:/out .; echo in > in; docker cp -q in box:/in
        quietly unpause box; inside 'cat /in; echo later > /in'; quietly stop box; docker cp -q box:/in .; cat out in" => "in\nout\nlater";
    cp_before_the_start_and_while_stopped: r#"later docker rm box; echo in > in
        quietly create --runtime "$RUNTIME" --name box --network none $BUSYBOX sh -c 'cat /in; echo out > /out'
        docker cp -q in box:/in; docker start -a box; docker cp -q box:/out got; cat got; echo again > in; docker cp -q in box:/in; docker start -a box"# => "in\nout\nagain";
    commit: "idle; inside 'echo new > /made; rm /bin/vi; rm -r /etc/group /var; mkdir /var; touch /var/only'; IMAGE=committed
        later docker rmi $IMAGE; quietly commit box $IMAGE; once 'cat /made; ls /var; ls /bin /etc | grep -xE \"vi|group|sh\"'" => "new\nonly\nsh";
    commit_without_a_pause: "idle; inside 'echo new > /made'; IMAGE=committed
        later docker rmi $IMAGE; quietly commit --pause=false box $IMAGE; once 'cat /made'" => "new";
    diff: "idle; inside 'echo new > /made; rm /bin/vi; echo >> /etc/group'; changes() { docker diff box | grep -E 'made|vi|group|more|busybox' | sort; }
        changes; quietly stop box; changes | wc -l" => "A /made\nC /etc/group\nD /bin/vi\n3";
    export: "idle; inside 'echo new > /made; rm /bin/vi'; export_box; tar xOf all.tar made; tar tf all.tar | grep -xE 'bin/(vi|sh)|proc/.+'" => "new\nbin/sh";
    stop_and_start_keep_files: r#"idle
        inside 'mkdir /d; echo kept > /d/f; ln /d/f /d/g; chmod 4750 /d/f; chown 7 /d; rm /bin/vi; rm -r /home; ln -s d /home; truncate -s 1G /holes'
        quietly stop box; quietly start box
        inside 'cat /home/g; stat -c "%a %h %u" /d/f /d | cut -c1-6; stat -c %s:%b /holes; ! ls /bin/vi'"# => "kept\n4750 2\n755 2 \n1073741824:0";
}
