"""All the attachments of one daemon, with the rules, state and storage that outlast each."""
