from medprompt_dspy.cli import main

main()
